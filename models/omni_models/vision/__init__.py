"""What lets a language model see: how pictures become patches, and transformers' vision towers."""
