"""Trains a small neural network on scikit-learn's built-in digits, tracked by MLflow and envtrack."""

import mlflow
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import envtrack

images, digits = load_digits(return_X_y=True)
train_images, test_images, train_digits, test_digits = train_test_split(images / 16, digits, random_state=0)
model = MLPClassifier(hidden_layer_sizes=(256, 256), random_state=0)

mlflow.set_experiment("digits")
with mlflow.start_run() as run:
    mlflow.log_param("hidden_layers", model.hidden_layer_sizes)
    tracking = envtrack.attach(run, interval=0.25, window=0.5)  # the defaults suit runs of minutes to months
    for epoch in range(60):
        with tracking.step():
            model.partial_fit(train_images, train_digits, classes=range(10))
        mlflow.log_metric("accuracy", model.score(test_images, test_digits), step=epoch)

print(run.info.experiment_id, run.info.run_id)
