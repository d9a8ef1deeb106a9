"""`Kronecker`: exact inference on a full grid."""
