"""`mini-judge`, which checks the images and videos of `mini` against their prompts."""
