"""What the machine provides: the native libraries, threads, memory and output streams."""
