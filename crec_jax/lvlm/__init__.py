"""Training the binding module inside a frozen LVLM."""
