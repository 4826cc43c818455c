"""What a call may ask for, and how `resolve` fills in the rest. Nothing here imports torch."""
