"""The pictures of a plan, for the README: python scripts/plan_picture.py > docs/plan.svg"""

import re

import cutebuild as cb
from cutebuild.views import facts, pictures

plan = cb.select(schedule="KernelTmaWarpSpecialized2SmNvf4Sm100", arch="sm100")
stacked, top = [], 0
for picture in (pictures.budget(facts.shared_memory(plan)), pictures.pipeline(plan)):
    stacked.append(f'<g transform="translate(0 {top})">{picture}</g>')
    top += int(re.findall(r'height="(\d+)"', picture)[0])
print(pictures.svg(top, stacked))
