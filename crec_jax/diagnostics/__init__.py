"""TransBind's diagnostics: minimal pairs, and what a model does on them."""
