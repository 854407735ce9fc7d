from tests.compiler.operators.conftest import target  # noqa: F401
