from nybl._C import Error


def bad_argument(operation: str, argument: str, expected: object, got: object) -> Error:
    """An error worded as the C++ library words its own."""
    return Error(f"{operation}: {argument}: expected {expected}, got {got}")
