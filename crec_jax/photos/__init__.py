"""The `photos` preset: a small trained head over frozen OWL-ViT and SigLIP features."""
