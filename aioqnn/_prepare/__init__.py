"""The application's side of a load: from what the user gave to a model that is fit to run."""
