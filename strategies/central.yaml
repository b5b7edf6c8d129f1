# All images in one place. Add privacy.epsilon=inf for the ceiling without privacy.
strategy: central
