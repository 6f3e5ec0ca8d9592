"""The site side: local training, site state and policy, and the Flower ClientApp."""
