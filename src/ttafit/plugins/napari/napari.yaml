name: ttafit
display_name: ttafit
categories: [Annotation, Segmentation]
contributions:
  commands:
    - id: ttafit.review
      title: Review, correct and refit
      python_name: ttafit.plugins.napari.widget:ReviewWidget
  widgets:
    - command: ttafit.review
      display_name: Review and refit
