"""What the commands other than `encode` do: checks, measurements, local ranks and servers."""
