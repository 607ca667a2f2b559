"""The data sets that have a name."""

SAMPLE = "fashion-mnist-sample"
TORCHVISION = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "svhn": "SVHN",
}
DATASETS = (SAMPLE, *TORCHVISION)
DATA_DIR = "~/.cache/flwr-sepal"
