from ._select_features import select_features as select_features
