import pytest
import sympy

from nas_surrogate.formula.export import MINUS, to_latex, to_mathml, to_sympy
from nas_surrogate.formula.parser import parse

pytestmark = pytest.mark.filterwarnings("error")


def outline(items):
    return " ".join(
        item.text or (f"[{outline(item)}]" if item.tag == "mrow" else item.tag + outline(item))
        for item in items
    ).translate(str.maketrans(MINUS + "\N{MIDDLE DOT}\N{MULTIPLICATION SIGN}", "-*x"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a - (b + c)*-3", "a - [( b + c )] * [( - 3 )]"),
        ("a - -b*c", "a - [( - b * c )]"),
        ("(a + b)/(c*d)", "mfrac[a + b] [c * d]"),
        ("(a/b)^(c + d)", "msup[( mfrac[a] [b] )] [c + d]"),
        ("(-2)^a", "msup[( - 2 )] [a]"),
        ("square(a) + square(-a)", "msup[( a )] [2] + msup[( - a )] [2]"),
        ("1.5e-7^2", "msup[( 1.5 x msup10 [- 7] )] [2]"),
        ("-sqrt(abs(log(exp(1))))", "- msqrt[[| ln [( exp [( 1 )] )] |]]"),
        (r"`a_1 } &amp; \bf`*`7`", r"a_1 } &amp; \bf * 7"),
        ("`<mi>&`", "<mi>&"),
    ],
)
def test_mathml(text, expected):
    assert outline(to_mathml(parse(text))) == expected


def test_a_leading_minus_is_no_place_to_break_a_line():
    signs = [item.get("form") for item in to_mathml(parse("-a - b")) if item.text == MINUS]
    assert signs == ["prefix", None]


def test_sympy_takes_names_as_plain_symbols():
    names = ["lambda", "N", "S", "E", "I", "pi", "beta", "conv.k", "batch size"]
    exported = to_sympy(parse("*".join(f"`{name}`" for name in names)))
    assert exported.free_symbols == {sympy.Symbol(name) for name in names}
    assert sympy.lambdify([sympy.Symbol(name) for name in names], exported)(*[2] * 9) == 2**9


def test_sympy_neither_cancels_nor_rounds():
    assert to_sympy(parse("x/x")).free_symbols == {sympy.Symbol("x")}
    assert float(to_sympy(parse("0.12345678901234568"))) == 0.12345678901234568


@pytest.mark.parametrize(
    ("text", "latex"),
    [
        ("(1 + 2)/(3*4)", r"\frac{1 + 2}{3 \cdot 4}"),
        ("(1 + 2)*-3", r"\left(1 + 2\right) \cdot \left(-3\right)"),
        ("(1/2)^(3 + 4)", r"\left(\frac{1}{2}\right)^{3 + 4}"),
        ("square(2)^3", r"\left(\left(2\right)^{2}\right)^{3}"),
        ("1.5e-7^2", r"\left(1.5 \times 10^{-7}\right)^{2}"),
        ("-sqrt(abs(log(exp(1))))", r"-\sqrt{\left|\ln\left(\exp\left(1\right)\right)\right|}"),
        ("lambda - `batch size`", r"\text{lambda} - \text{batch size}"),
        (r"`top_1 %}\bf`", r"\text{top\_1 \%\}\textbackslash{}bf}"),
    ],
)
def test_latex(text, latex):
    assert to_latex(parse(text)) == latex
