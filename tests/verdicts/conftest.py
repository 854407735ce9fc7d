from tests.model_zoo.samples import own_environment

__all__ = ["own_environment"]
