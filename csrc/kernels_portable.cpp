// The kernels for any processor.
#include "codec.h"

namespace msamp {

const Kernels kPortableKernels = {encode<Scalar>, decode<Scalar>, recode<Scalar>};

}  // namespace msamp
