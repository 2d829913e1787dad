"""What both ends of the relay share: frames, bus subjects, flow control, load reports, tracing and HTTP clients."""
