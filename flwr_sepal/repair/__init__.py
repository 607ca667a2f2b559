"""Take accepted updates back out of a global model."""
