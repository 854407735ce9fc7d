from dataclasses import dataclass


@dataclass(frozen=True)
class Config:
    db: str = "farm.db"


def load_config() -> Config:
    return Config()
