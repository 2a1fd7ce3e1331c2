# The public names. Type checkers and editors read this file, and so does __init__.py.

from cutebuild import collectives as collectives
from cutebuild import epilogue as epilogue
from cutebuild import rules as rules
from cutebuild import schedules as schedules
from cutebuild.api import build_epilogue as build_epilogue
from cutebuild.api import build_gemm as build_gemm
from cutebuild.api import build_mainloop as build_mainloop
from cutebuild.api import building_for as building_for
from cutebuild.bench.tune import tune as tune
from cutebuild.nn.ahead import build_ahead as build_ahead
from cutebuild.nn.linear import Linear as Linear
from cutebuild.nn.quantized import QuantizedExperts as QuantizedExperts
from cutebuild.nn.quantized import QuantizedLinear as QuantizedLinear
from cutebuild.nn.swap import swap_linear_layers as swap_linear_layers
from cutebuild.ops.bundles import export_bundle as export_bundle
from cutebuild.ops.bundles import load_bundle as load_bundle
from cutebuild.ops.functional import grouped_matmul as grouped_matmul
from cutebuild.ops.functional import linear as linear
from cutebuild.ops.functional import matmul as matmul
from cutebuild.ops.functional import quantize as quantize
from cutebuild.ops.moe import moe as moe
from cutebuild.ops.team import team as team
from cutebuild.pretrained import from_pretrained as from_pretrained
from cutebuild.quantization.checkpoints import Checkpoint as Checkpoint
from cutebuild.quantization.planar import Planar as Planar
from cutebuild.quantization.quantized import Quantized as Quantized
from cutebuild.quantization.sparse import Compressed as Compressed
from cutebuild.quantization.sparse import compress as compress
from cutebuild.quantization.sparse import prune as prune
from cutebuild.runtime.faults import check as check
from cutebuild.runtime.gemm import Gemm as Gemm
from cutebuild.runtime.gemm import load as load
from cutebuild.runtime.peers import Peers as Peers
from cutebuild.schedules.files import load_request as load_request
from cutebuild.schedules.files import save_request as save_request
from cutebuild.schedules.kernel_names import read_kernel_name as read_kernel_name
from cutebuild.schedules.select import explain as explain
from cutebuild.schedules.select import select as select
from cutebuild.spec.errors import IllegalConfig as IllegalConfig
from cutebuild.spec.plan import Plan as Plan
from cutebuild.spec.request import RequestKeywords as RequestKeywords
from cutebuild.trtllm.reader import read_gemm_options as read_gemm_options
from cutebuild.views.explorer import explorer as explorer
from cutebuild.views.table import explore as explore

__version__: str
