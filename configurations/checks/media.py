"""torchvision and torchaudio do their jobs on the CPU. Their builds only warn about a library that they cannot find."""

import io

import torch
import torchaudio
import torchvision
from common import run
from PIL import Image
from torch.testing import assert_close
from torchvision.transforms.functional import pil_to_tensor


def decodes(kind):
    """The case for one image format: torchvision must read what Pillow, with libraries of its own, wrote."""

    def case():
        ramp = Image.linear_gradient("L")
        file = io.BytesIO()
        Image.merge("RGB", (ramp, ramp.rotate(90), ramp.rotate(180))).save(file, kind)
        decoded = torchvision.io.decode_image(torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8))
        assert_close(decoded.int(), pil_to_tensor(Image.open(file).convert("RGB")).int(), atol=4, rtol=0)

    case.__name__ = f"torchvision_{kind}"
    return case


def same_cuda_as_torch():
    # Each raises if it was compiled with another CUDA version, or cannot load its compiled code.
    assert torchvision.extension._has_ops(), "torchvision cannot load its compiled ops"
    torchvision.extension._check_cuda_version()
    torchaudio._extension._check_cuda_version()


def torchvision_model():
    scores = torchvision.models.resnet18().eval()(torch.rand(1, 3, 64, 64))
    assert scores.shape == (1, 1000) and scores.isfinite().all()


def torchvision_nms():
    boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 11, 11], [20, 20, 30, 30]])
    kept = torchvision.ops.nms(boxes, torch.tensor([0.9, 0.8, 0.7]), 0.5).tolist()
    assert kept == [0, 2], f"kept boxes {kept}"


def torchaudio_filter():
    # The answer of y[n] = x[n] + y[n - 1] / 2 to one pulse.
    answer = torchaudio.functional.lfilter(torch.eye(8)[0], torch.tensor([1.0, -0.5]), torch.tensor([1.0, 0.0]))
    assert_close(answer, 0.5 ** torch.arange(8.0))


def torchaudio_alignment():
    # Unlike the filter, this has no fallback in Python.
    scores = torch.eye(3)[None, [1, 0, 2]].mul(9).log_softmax(-1)
    path, _ = torchaudio.functional.forced_align(scores, torch.tensor([[1, 2]]))
    assert path.tolist() == [[1, 0, 2]], f"aligned as {path.tolist()}"


# torchvision has announced that it will drop its decoders.
formats = ("jpeg", "png", "webp", "gif") if hasattr(torchvision.io, "decode_image") else ()
vision = (*map(decodes, formats), torchvision_model, torchvision_nms)
run(same_cuda_as_torch, *vision, torchaudio_filter, torchaudio_alignment)
