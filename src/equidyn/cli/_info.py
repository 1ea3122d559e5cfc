"""`equidyn info`."""

from equidyn import ops, provenance
from equidyn.errors import InputError
from equidyn.models import import_escnn


def describe_installation() -> str:
    try:
        import_escnn()
        steerable = "available"
    except InputError as error:
        steerable = str(error)
    sections = {
        "versions": {name: version or "not installed" for name, version in provenance.versions().items()},
        "kernels": ops.build_info(),
        "extras": {"steerable models": steerable},
    }
    return "\n".join(
        "\n".join([title, *(f"  {name}: {value}" for name, value in facts.items())])
        for title, facts in sections.items()
    )
