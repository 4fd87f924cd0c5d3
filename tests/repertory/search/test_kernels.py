"""Rules that every function compiled by numba must follow."""

import ast

from harness import ROOT

from deploy.cluster.bundle import PACKAGES


def test_no_compiled_function_has_a_comprehension_as_an_operand():
    """Python inlines comprehensions since 3.12. The other operand then loses its line, and numba cannot compile it."""
    kernels = [
        node
        for package in PACKAGES
        for path in (ROOT / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef) and any("njit" in ast.unparse(one) for one in node.decorator_list)
    ]
    faults = [
        f"{kernel.name}: {ast.unparse(node)}"
        for kernel in kernels
        for node in ast.walk(kernel)
        if isinstance(node, ast.BinOp | ast.Compare) and any(isinstance(one, ast.ListComp) for one in ast.walk(node))
    ]
    assert kernels and faults == []
