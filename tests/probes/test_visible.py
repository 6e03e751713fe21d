import pytest

from tune_headroom.probes.visible import PhysicalCard, Slice, select

A, B, C = (
    f"GPU-{start}-f1f2-790b-68d9-acc6fabb8db8" for start in ("94aa0000", "94bb0000", "c" * 8)
)
SMALL, LARGE = (f"MIG-{digit * 8}-f1f2-790b-68d9-acc6fabb8db8" for digit in "12")
BOARDS = [
    PhysicalCard(A),
    PhysicalCard(B),
    PhysicalCard(C, (Slice(SMALL, 7, 0), Slice(LARGE, 2, 0))),
]


@pytest.mark.parametrize(
    ("value", "uuids"),
    [
        (None, [A, B, SMALL]),
        ("", []),
        ("NoDevFiles", []),
        ("-1", []),
        ("1,0", [B, A]),
        ("1, +0", [B, A]),
        ("1gpu", [B]),
        ("1,7,0", [B]),
        ("0,-1,1", [A]),
        ("0,,1", [A]),
        ("0,0", []),
        (f"{B},{A}", [B, A]),
        (f"{B},{B}", []),
        (f"{B},0", [B]),
        (f"0,{B}", [A]),
        (f" {B}", []),
        (f"{B}zz", [B]),
        ("GPU-94b,GPU-94A", [B, A]),
        ("GPU-94", []),
        ("GPU-", []),
        ("gpu-94b", []),
        (C, [SMALL]),
        (f"{LARGE},MIG-11", [LARGE, SMALL]),
        (f"MIG-{C}/2/0", [LARGE]),
        (f"MIG-{C}/3/0", []),
    ],
)
def test_spellings(value, uuids):
    assert list(select(value, BOARDS).values()) == uuids


def test_entries_are_kept_as_written_since_ray_hands_them_on():
    assert list(select("1, 0", BOARDS)) == ["1", " 0"]
    assert list(select(None, BOARDS)) == ["0", "1", "2"]
