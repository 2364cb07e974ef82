"""The publications that a methods paragraph can cite, by the citation that it uses."""

REFERENCES = {
    "Breiman 2001": "Breiman L (2001). Random forests. Machine Learning 45, 5–32.",
    "Brenning and Suesse 2026": (
        "Brenning A, Suesse T (2026). Aligning validation with deployment: target-weighted cross-validation for "
        "spatial prediction. arXiv:2603.29981."
    ),
    "Linnenbrink et al. 2024": (
        "Linnenbrink J, Milà C, Ludwig M, Meyer H (2024). kNNDM CV: k-fold nearest-neighbour distance matching "
        "cross-validation for map accuracy estimation. Geoscientific Model Development 17, 5897–5912."
    ),
    "Mascaro et al. 2014": (
        "Mascaro J, Asner GP, Knapp DE, et al. (2014). A tale of two “forests”: random forest machine learning aids "
        "tropical forest carbon mapping. PLoS ONE 9, e85993."
    ),
    "Meyer and Pebesma 2021": (
        "Meyer H, Pebesma E (2021). Predicting into unknown space? Estimating the area of applicability of spatial "
        "prediction models. Methods in Ecology and Evolution 12, 1620–1633."
    ),
    "Milà et al. 2022": (
        "Milà C, Mateu J, Pebesma E, Meyer H (2022). Nearest neighbour distance matching leave-one-out "
        "cross-validation for map validation. Methods in Ecology and Evolution 13, 1304–1316."
    ),
    "Ploton et al. 2020": (
        "Ploton P, Mortier F, Réjou-Méchain M, et al. (2020). Spatial validation reveals poor predictive performance "
        "of large-scale ecological mapping models. Nature Communications 11, 4540."
    ),
}


def list_cited_references(text: str) -> list[str]:
    """Return the full reference of each citation in `text`."""
    return [reference for citation, reference in REFERENCES.items() if citation in text]
