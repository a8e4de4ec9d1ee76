"""What the sandbox takes from this machine: processes, programs, Debian packages and its Docker."""
