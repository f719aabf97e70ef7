"""log and exp of float64 lanes, to within rounding. LLVM's own call libm once for each lane."""

import math
from typing import Any

from .lanes import biased_exponent, biased_power, floor, if_less, larger, like, mantissa
from .launch import inlined

BIAS = 2.0**52 + 1023
LN2, ROOT2 = math.log(2), math.sqrt(2)
LOG_TERMS = tuple(2 / n for n in range(19, 0, -2))
EXP_TERMS = tuple(1 / math.factorial(n) for n in range(12, -1, -1))


@inlined
def log(x: Any) -> Any:
    """Of positive numbers: log m = 2 artanh((m - 1) / (m + 1)), for the mantissa m nearest to 1."""
    m, exponent = mantissa(x), biased_exponent(x) - BIAS
    m, exponent = if_less(m, ROOT2, m, m * 0.5), if_less(m, ROOT2, exponent, exponent + 1.0)
    ratio = (m - 1.0) / (m + 1.0)
    return exponent * LN2 + ratio * _polynomial(ratio * ratio, LOG_TERMS)


@inlined
def exp(x: Any) -> Any:
    """Of numbers up to 700. It gives no less than e⁻⁷⁰⁰."""
    x = larger(x, -700.0)
    exponent = floor(x * (1 / LN2) + 0.5)
    return biased_power(exponent + BIAS) * _polynomial(x - exponent * LN2, EXP_TERMS)


@inlined
def _polynomial(x: Any, terms: Any) -> Any:
    value = like(x, 0.0)
    for term in terms:
        value = value * x + term
    return value
