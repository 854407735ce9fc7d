"""Image classifiers, with each paper's kinds of block, but few of them and narrow."""

from tests.compiler.network import Network


def classify(net, x):
    return net.model(net.linear(net.Flatten(net.GlobalAveragePool(x)), 10))


def bottleneck(net, x, width, stride=1, groups=1, dilation=1):
    y = net.unit(
        net.unit(x, width // 2, 1), width // 2, 3, stride, groups=groups, dilation=dilation
    )
    if stride != 1 or x.width != width:
        x = net.batch_norm(net.conv(x, width, 1, stride))
    return net.Relu(net.batch_norm(net.conv(y, width, 1)) + x)


def resnet_stages(net, x, strides=(1, 2, 2), **options):
    """The output of each stage."""
    x, stages = net.max_pool(net.unit(x, 16, 7, 2), 3, 2, 1), []
    for stride in strides:
        x = bottleneck(net, x, 32, stride, **options)
        stages.append(x)
    return stages


def resnet50():
    net = Network()
    x = resnet_stages(net, net.image())[-1]
    return classify(net, bottleneck(net, x, x.width))


def inception_v3():
    net = Network()

    def chain(x, *sizes):
        for size in sizes:
            x = net.unit(x, 8, size)
        return x

    def pooled(x):
        return chain(net.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4), 1)

    x = net.max_pool(net.unit(net.image(), 16, 3, 2, pad=False), 3, 2)
    x = net.join(chain(x, 1), chain(x, 1, 5), chain(x, 1, 3, 3), pooled(x))
    x = net.join(net.unit(x, 16, 3, 2, pad=False), net.max_pool(x, 3, 2))
    x = net.join(chain(x, 1), chain(x, 1, (1, 7), (7, 1)), pooled(x))
    fork = chain(x, 1)
    return classify(net, net.join(chain(x, 1), chain(fork, (1, 3)), chain(fork, (3, 1))))


def mobilenet_v2():
    net = Network()

    def relu6(x):
        return net.Clip(x, 0.0, 6.0)

    x = net.unit(net.image(), 8, 3, 2, activation=relu6)
    for width, stride in ((8, 1), (12, 2), (12, 1)):
        y = net.unit(x, 6 * x.width, 1, activation=relu6)
        y = net.unit(y, y.width, 3, stride, groups=y.width, activation=relu6)
        y = net.batch_norm(net.conv(y, width, 1))
        x = x + y if stride == 1 else y
    return classify(net, net.unit(x, 32, 1, activation=relu6))


def densenet():
    net = Network()

    def layer(x, *shape):
        return net.conv(net.Relu(net.batch_norm(x)), *shape)

    def block(x):
        features = [x]
        for _ in range(2):
            features.append(layer(layer(net.join(*features), 16, 1), 4, 3))
        return net.join(*features)

    x = block(net.max_pool(net.unit(net.image(), 8, 7, 2), 3, 2, 1))
    x = block(net.AveragePool(layer(x, 8, 1), kernel_shape=[2, 2], strides=[2, 2]))
    return classify(net, net.Relu(net.batch_norm(x)))
