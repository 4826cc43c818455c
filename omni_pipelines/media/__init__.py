"""Reading and writing images, videos and sound."""
