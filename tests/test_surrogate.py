import math

import pytest
import torch
from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.serverapp.strategy import FedAvg
from helpers import QUICK, Nodes, content
from torch import nn

from flwr_sepal import Defended, SuDA, SurrogateLoss, receive_surrogate
from flwr_sepal.flower.arrays import to_record
from flwr_sepal.flower.surrogate import RECORD
from flwr_sepal.methods.suda.objective import alignment
from flwr_sepal.methods.suda.stylegan import STYLE_SIZE, ModulatedConvolution
from flwr_sepal.methods.suda.surrogate import make_surrogate
from flwr_sepal.models import cnn
from flwr_sepal.nn.images import Examples
from flwr_sepal.nn.weights import snapshot


@pytest.mark.parametrize("source", ["stylegan", "cnn", "noise"])
@pytest.mark.parametrize(("shape", "classes"), [((1, 28, 28), 10), ((3, 9, 70), 3), ((3, 4, 4), 7)])
def test_each_class_is_a_style_of_its_own(source, shape, classes):
    data = make_surrogate(shape, classes, 12 * classes + 1, source)
    assert data.images.shape == (12 * classes + 1, *shape)
    assert data.labels.bincount().tolist() == [13] + [12] * (classes - 1)
    pixels = data.to("cpu").images.flatten(1)
    centres = torch.stack([pixels[data.labels == label].mean(0) for label in range(classes)])
    assert (torch.cdist(pixels, centres).argmin(1) == data.labels).float().mean() > 0.9
    assert len(pixels.unique(dim=0)) == len(pixels)


def test_demodulation_keeps_unit_variance_whatever_the_style():
    convolution = ModulatedConvolution(8, 8, 1, demodulate=True)
    outputs = convolution(torch.randn(2, 8, 64, 64), 10 * torch.randn(2, STYLE_SIZE))
    assert outputs.std((2, 3)) == pytest.approx(torch.ones(2, 8), abs=0.05)


def test_equation_6_by_hand():
    # Each of the two class-0 features sees its partner at cosine 1 and the other at 0.
    features, labels = torch.tensor([[1.0, 0], [3, 0], [0, 1]]), torch.tensor([0, 0, 1])
    each = -math.log(math.e / (math.e + 1))
    assert alignment(features, labels, temperature=1).item() == pytest.approx(2 * each / 3)


def test_equations_5_and_7_by_hand():
    model = nn.Sequential(nn.Flatten(), nn.Linear(2, 4))
    nn.init.zeros_(model[1].weight), nn.init.zeros_(model[1].bias)
    data = Examples(torch.eye(2).view(2, 1, 1, 2), torch.tensor([0, 1]))
    crossed = data.images, data.labels.flip(0)
    # Uniform outputs cost log 4, on real and on surrogate images.
    assert SurrogateLoss(data, weight=0)(model, *crossed).item() == pytest.approx(2 * math.log(4))
    # Each feature's partner is at cosine 0 and a stranger at cosine 1: 1 / 0.07.
    loss = SurrogateLoss(data, weight=2)(model, *crossed)
    assert loss.item() == pytest.approx(2 * math.log(4) + 2 / 0.07, rel=1e-4)
    aligned = SurrogateLoss(data, weight=2)(model, data.images, data.labels)
    assert aligned.item() == pytest.approx(2 * math.log(4), abs=1e-4)


@pytest.mark.parametrize("head", [nn.Softmax(1), nn.LogSoftmax(1)])
def test_loss_is_the_same_for_probabilities_and_normalized_inputs(head):
    model, data = cnn((1, 8, 8), 3).eval(), make_surrogate((1, 8, 8), 3, 6, "noise")
    images, labels = torch.rand(6, 1, 8, 8), torch.arange(6) % 3

    class Undo(nn.Module):
        def forward(self, x):
            return x * 0.25 + 0.5

    wrapped = nn.Sequential(Undo(), model, head)
    other = SurrogateLoss(data, mean=0.5, std=0.25)(wrapped, (images - 0.5) / 0.25, labels)
    assert other.item() == pytest.approx(SurrogateLoss(data)(model, images, labels).item(), 1e-4)


def test_each_node_receives_the_data_once_and_again_after_losing_it():
    model = cnn((1, 8, 8), 3)
    strategy = Defended(FedAvg(), model=model, input_shape=(1, 8, 8), defense=SuDA(**QUICK["suda"]))
    contexts = {node: Context(1, node, {}, RecordDict(), {}) for node in (5, 6)}
    carried = []
    for number in range(1, 6):
        if number == 3:
            contexts[6].state = RecordDict()
        arrays, replies = to_record(snapshot(model)), []
        for message in strategy.configure_train(number, arrays, ConfigRecord(), Nodes(contexts)):
            node = message.metadata.dst_node_id
            carried += [(number, node)] * (RECORD in message.content)
            try:
                assert len(receive_surrogate(message, contexts[node])) == 80
                replies.append(Message(content(snapshot(model)), reply_to=message))
            except RuntimeError as error:
                replies.append(Message(Error(2, str(error)), reply_to=message))
        strategy.aggregate_train(number, replies)
    assert sorted(carried) == [(1, 5), (1, 6), (4, 6)]


def test_receiver_returns_none_under_a_server_without_suda():
    message = Message(RecordDict({"config": ConfigRecord()}), 1, "train")
    assert receive_surrogate(message, Context(1, 1, {}, RecordDict(), {})) is None
