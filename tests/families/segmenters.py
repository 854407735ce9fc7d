"""Networks that give a value for each pixel."""

from tests.compiler.network import Network
from tests.families.classifiers import bottleneck, resnet_stages


def pyramid(net, stages, width=16):
    """A feature pyramid, finest level first."""
    levels = [net.conv(stages[-1], width, 1)]
    for stage in reversed(stages[:-1]):
        lateral = net.conv(stage, width, 1)
        levels.insert(0, lateral + net.resize_like(levels[0], lateral))
    return [net.conv(level, width) for level in levels]


def dbnet():
    """Differentiable binarisation: a map of probabilities against a map of thresholds."""
    net = Network()
    finest, *others = pyramid(net, resnet_stages(net, net.image()), 8)
    fused = net.join(finest, *(net.resize_like(level, finest) for level in others))

    def head():
        x = net.Relu(net.batch_norm(net.deconv(net.unit(fused, 8), 8)))
        return net.Sigmoid(net.deconv(x, 1))

    probability = head()
    return net.model(probability, net.Sigmoid((probability - head()) * 5.0))


def fcn():
    net = Network()
    image = net.image()
    x = bottleneck(net, resnet_stages(net, image, (1, 2))[-1], 32, dilation=2)
    return net.model(net.resize_like(net.conv(net.unit(x, 16), 5, 1), image, "linear"))


def unet():
    """The way up is padded to the size of the way down, so any size fits."""
    net = Network()

    def twice(x, width):
        return net.unit(net.unit(x, width), width)

    x, skips = twice(net.image(), 8), []
    for width in (16, 32):
        skips.append(x)
        x = twice(net.max_pool(x), width)
    for skip in reversed(skips):
        x = net.deconv(x, skip.width)
        missing = net.Concat([0] * 6, net.cut(net.Shape(skip) - net.Shape(x), 2, 4), axis=0)
        x = twice(net.join(skip, net.Pad(x, missing)), skip.width)
    return net.model(net.conv(x, 2, 1))
