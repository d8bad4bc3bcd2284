"""An evaluation's gates as JUnit XML, which build servers show."""

from xml.etree.ElementTree import Element, SubElement, tostring

from a3d.evaluation.result import Evaluation


def junit(result: Evaluation, name: str) -> bytes:
    """A gate that does not hold is a failure, and an inconclusive run an error."""
    cases = [("conclusive", "error" * (not result.conclusive), " ".join(result.reasons))]
    cases += [(gate.requirement, "failure" * (not gate.passed), str(gate)) for gate in result.gates]
    counts = {f"{kind}s": str(sum(fault == kind for _, fault, _ in cases)) for kind in ("failure", "error")}
    root = Element("testsuites")
    suite = SubElement(
        root, "testsuite", counts, name=_legal(name), tests=str(len(cases)), time=f"{result.seconds:.3f}"
    )
    for title, fault, message in cases:
        case = SubElement(suite, "testcase", classname="a3d", name=_legal(title))
        SubElement(case, fault or "system-out", {"message": _legal(message)} if fault else {}).text = _legal(message)
    return tostring(root, "utf-8", xml_declaration=True)


def _legal(text: str) -> str:
    """XML has no way to write a control character."""
    return "".join(character if character.isprintable() else "?" for character in text)
