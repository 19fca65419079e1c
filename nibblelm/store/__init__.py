"""What is kept on this machine between runs: downloads from the Hub, and exports of models."""
