"""The C-REC network, in Linen. `outputs` holds the legend of axis names."""
