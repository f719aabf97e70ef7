"""The errors that a command reports in one line, without a traceback."""

FAILURES = (ImportError, MemoryError, OSError, RuntimeError, TypeError, ValueError)


def one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError):
        return "out of memory; lower --max-reference or --memory-limit"
    return " ".join(str(error).strip().splitlines())
