"""DiagTrans: minimal pairs are proposed, instantiated and verified."""
