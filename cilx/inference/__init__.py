"""Using a trained model: prediction, features and export."""
