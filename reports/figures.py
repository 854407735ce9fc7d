"""Numbers as people read them."""


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def figure(value: float | None, unit: str = "") -> str:
    """To three significant digits, with no exponent for large values."""
    if value is None:
        return "-"
    return f"{value:,.0f}{unit}" if abs(value) >= 999.5 else f"{value:.3g}{unit}"


def error_figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}" if value else "0"
