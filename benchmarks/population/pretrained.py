"""Published backbones, to be fine-tuned in full, by LoRA, or by the head alone.

Their weights are downloaded from the Hugging Face Hub. Only what is trained is exchanged.
"""

from collections.abc import Callable

from safetensors.torch import load_file
from torch import Tensor, nn

from flwr_sepal.nn.images import Shape

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class _Logits(nn.Module):
    def forward(self, outputs: dict[str, Tensor]) -> Tensor:
        return outputs["logits"]


def _taking_pixels(*layers: nn.Module) -> nn.Module:
    from torchvision.transforms import Normalize  # these libraries are slow to import

    return nn.Sequential(Normalize(_MEAN, _STD), *layers)


def resnet18(shape: Shape, classes: int) -> nn.Module:
    from huggingface_hub import hf_hub_download
    from torchvision import models

    model = models.resnet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    model.fc = nn.Linear(model.fc.in_features, classes)
    return _taking_pixels(model)


def _dinov2(classes: int) -> nn.Module:
    from transformers import AutoModelForImageClassification as Model

    model: nn.Module = Model.from_pretrained("facebook/dinov2-small", num_labels=classes)
    return model


def dinov2_lora(shape: Shape, classes: int) -> nn.Module:
    from peft import LoraConfig, inject_adapter_in_model

    model = _dinov2(classes)
    inject_adapter_in_model(
        LoraConfig(r=4, target_modules="all-linear"), model.get_submodule("dinov2")
    )
    return _taking_pixels(model, _Logits())


def dinov2_head(shape: Shape, classes: int) -> nn.Module:
    model = _dinov2(classes)
    model.get_submodule("dinov2").requires_grad_(False)
    return _taking_pixels(model, _Logits())


PRETRAINED_MODELS: dict[str, Callable[[Shape, int], nn.Module]] = {
    "resnet18": resnet18,
    "dinov2-lora": dinov2_lora,
    "dinov2-head": dinov2_head,
}
