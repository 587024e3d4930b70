"""What `kvlift plan` does: the hit ratio that a trace of requests would get from each capacity."""
