"""A contract for the import linter: no package imports another one's private modules or names."""

import re

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, output


class PrivateImports(Contract):
    """A name that starts with an underscore belongs to the top-level package of equidyn that holds it."""

    def check(self, graph: ImportGraph, verbose: bool, **kwargs: object) -> ContractCheck:
        breaches = [
            f"{importer}:{line['line_number']}: {line['line_contents']}"
            for importer in sorted(graph.modules)
            for imported in graph.find_modules_directly_imported_by(importer)
            if imported.startswith("equidyn.") and importer.split(".")[:2] != imported.split(".")[:2]
            for line in graph.get_import_details(importer=importer, imported=imported)
            if "._" in imported or re.search(r"(import|,) _\w", line["line_contents"])
        ]
        return ContractCheck(kept=not breaches, metadata={"breaches": breaches})

    def render_broken_contract(self, check: ContractCheck) -> None:
        for breach in check.metadata["breaches"]:
            output.print_error(breach)
