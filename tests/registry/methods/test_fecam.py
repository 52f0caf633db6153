import torch
from support import load_tiny_digits, make_tiny_config, make_trainer


def test_classes_of_five_images_leave_base_classes_of_twenty_their_accuracy():
    model = make_trainer(make_tiny_config("fecam"), load_tiny_digits()).model
    feature_dim = model.backbone.feature_dim
    centres, mixing = 0.25 * torch.randn(16, feature_dim), torch.randn(feature_dim, feature_dim) / feature_dim**0.5

    def draw_features(classes, count):
        labels = torch.tensor(classes).repeat_interleave(count)
        return 6 + centres[labels] + torch.randn(len(labels), feature_dim) @ mixing, labels

    model.fit_classifier(*draw_features(range(12), 20))
    test_features, test_labels = draw_features(range(16), 100)
    is_old = test_labels < 12
    before = (model.classify(test_features).argmax(1) == test_labels)[is_old].float().mean()
    model.task = type("Task", (), {"index": 1})
    model.fit_classifier(*draw_features(range(12, 16), 5))
    is_correct = (model.classify(test_features).argmax(1) == test_labels).float()
    assert is_correct[is_old].mean() > 0.8 * before
    assert is_correct[~is_old].mean() > 0.5 * before
