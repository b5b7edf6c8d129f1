"""DICOM files, through pydicom, which is imported only when one is met."""
