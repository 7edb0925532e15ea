"""Counterfactual sample generation (section 2.1 of the paper), and a verified successor."""
