"""What lets a language model see: how images become patches, and transformers' vision towers."""
