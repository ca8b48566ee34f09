"""What a process really sends, by the kernel's count."""

import psutil


def bytes_written():
    """To any file or socket, by all threads, so gloo's headers are in it."""
    return psutil.Process().io_counters().write_chars
