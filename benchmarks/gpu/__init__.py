"""Every GPU check and timing, in stages that can be resumed: `make gpu`, or `make gpu-dry` on pretend CUDA."""
