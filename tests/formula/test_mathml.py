import pytest

from nas_surrogate.formula.export_mathml import MINUS, to_mathml
from nas_surrogate.formula.parser import parse


def outline(items):
    return " ".join(
        item.text or (f"[{outline(item)}]" if item.tag == "mrow" else item.tag + outline(item))
        for item in items
    ).translate(str.maketrans(MINUS + "\N{DOT OPERATOR}\N{MULTIPLICATION SIGN}", "-*x"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a - (b + c)*-3", "a - [( b + c )] * [( -3 )]"),
        ("a - -b*c", "a - [( - b * c )]"),
        ("(a + b)/(c*d)", "mfrac[a + b] [c * d]"),
        ("(a/b)^(c + d)", "msup[[( mfrac[a] [b] )]] [c + d]"),
        ("(-2)^a", "msup[[( -2 )]] [a]"),
        ("square(a) + square(-a)", "msup[a] [2] + msup[[( - a )]] [2]"),
        ("1.5e-7^2", "msup[[( 1.5 x msup[10] [-7] )]] [2]"),
        ("-sqrt(abs(log(exp(1))))", "- msqrt[[| ln [( exp [( 1 )] )] |]]"),
        ("`<mi>&`", "<mi>&"),
    ],
)
def test_mathml(text, expected):
    assert outline(to_mathml(parse(text))) == expected
