"""A kernel's machine code as nvdisasm lists it, and the loops in it."""

import re
from collections import defaultdict

from cutebuild.runtime.sass import disassemble

MMA, LOAD = r"\b(UTC[HQOI]MMA|[HQOI]G?MMA)\b", r"\bUTMALDG\b"
TMEM_STORE = r"\bSTTM\b"
_INSTRUCTION = re.compile(r"^\s+/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;|^(\.L_x_\d+):", re.M)
_BRANCH = re.compile(r"\bBRA\b.*`\((\S+)\)")


class Listing:
    def __init__(self, cubin):
        self.text = disassemble(cubin)
        self.code, labels = [], {}
        for instruction, label in _INSTRUCTION.findall(self.text):
            if label:
                labels[label] = len(self.code)
            else:
                self.code.append(instruction)
        self.targets = [(found := _BRANCH.search(text)) and labels[found[1]] for text in self.code]

    def innermost_loops(self, marker):
        """Those with the marker that hold no other such loop. A jump back from past an exit is no loop."""
        spans = [range(to, at + 1) for at, to in enumerate(self.targets) if to is not None and to <= at]
        marked = [at for at, text in enumerate(self.code) if re.search(marker, text)]
        exits = [at for at, text in enumerate(self.code) if text == "EXIT"]
        loops = [x for x in spans if any(at in x for at in marked) and not any(at in x for at in exits)]
        return [x for x in loops if not any(y != x and y[0] in x and y[-1] in x for y in loops)]

    def paths(self, marker):
        """The shortest turn of the smallest loop with the marker, by how many of those it executes."""
        code, targets, loop = self.code, self.targets, min(self.innermost_loops(marker), key=len)
        best = defaultdict(dict, {loop.start: {0: 0}})
        for at in loop:
            marked, conditional = bool(re.search(marker, code[at])), re.search(r"^@|BRA\S* !?U?P\d", code[at])
            onward = (
                [(at + 1, 0)] if conditional or at == loop[-1] or (targets[at] is None and not marked) else []
            )
            if marked:
                onward.append((at + 1, 1))
            if targets[at] and at < targets[at] < loop.stop:
                onward.append((targets[at], 0))
            for to, more in onward:
                for count, length in best[at].items():
                    best[to][count + more] = min(length + 1, best[to].get(count + more, len(loop)))
        return best[loop.stop]
