"""Small models, each a graph pattern that has broken a real compiler."""
