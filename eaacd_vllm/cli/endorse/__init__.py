"""`eaacd endorse`: Self-Endorsement, which `eaacd eval` can also measure."""
